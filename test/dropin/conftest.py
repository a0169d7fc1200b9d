from gpus import no_violations, pytest_configure  # noqa: F401
from ranks import preload, pytest_pyfunc_call  # noqa: F401

preload("transformers.trainer", "transformers.models.llama.modeling_llama", "lightning", "peft")
