# Installs system packages, the virtual environment and offstep itself. Sourced by tools/dev.

venv=$root/.venv
python=$venv/bin/python
export PATH=$venv/bin:$PATH
simulator=$root/test/simgpu
test_packages=(pytest pytest-xdist hypothesis transformers matplotlib auditwheel xxhash accelerate lightning peft trl
  chardet diffusers wheel)

die() {
  echo "tools/dev: $*" >&2
  exit 1
}

# Says what is happening, and shows the output only on failure.
quietly() {
  local log
  log=$(mktemp)
  echo "$1 ..." >&2
  shift
  if ! "$@" >"$log" 2>&1; then
    tail -n 60 "$log" >&2
    die "this failed: $* (the whole output is in $log)"
  fi
  rm -f "$log"
}

has_header() {
  # shellcheck disable=SC2086 # CPPFLAGS is a list of words
  printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" |
    "${CXX-c++}" ${CPPFLAGS-} -E -x c++ - >/dev/null 2>&1
}

# Looks for the thing itself, not for Debian's package, so that any other source of it will do.
is_present() {
  case $1 in
    g++) command -v "${CXX-c++}" ;;
    libhwy-dev) pkg-config --atleast-version=1.0.3 libhwy ;;
    libtbb-dev) has_header oneapi/tbb.h ;;
    libhwloc-dev) has_header hwloc.h ;;
    libboost-dev) has_header boost/lockfree/queue.hpp ;;
    libcli11-dev) has_header CLI/CLI.hpp ;;
    nlohmann-json3-dev) has_header nlohmann/json.hpp ;;
    libxxhash-dev) has_header xxhash.h ;;
    doctest-dev) has_header doctest/doctest.h ;;
    python3-venv) [[ -x $python ]] || python3 -c 'import ensurepip' ;;
    libopenmpi-dev) pkg-config --exists ompi ;;
    openmpi-bin) command -v mpirun ;;
    libclang-rt-dev) compgen -G "$(clang++ --print-resource-dir)/lib/*/libclang_rt.fuzzer*" ;;
    llvm-19) command -v llvm-mca-19 ;;
    qemu-user) command -v qemu-aarch64 ;;
    g++-aarch64-linux-gnu) command -v aarch64-linux-gnu-g++ ;;
    *) command -v "$1" ;;
  esac >/dev/null 2>&1
}

need_system() {
  local package missing=() as_root=()
  for package in g++ pkg-config python3-venv libhwy-dev libtbb-dev libhwloc-dev libboost-dev \
    libcli11-dev nlohmann-json3-dev libxxhash-dev doctest-dev "$@"; do
    is_present "$package" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  command -v apt-get >/dev/null ||
    die "install your system's equivalents of these Debian packages (docs/install.md has conda-forge's): ${missing[*]}"
  if (($(id -u) != 0)); then
    { command -v sudo && { sudo -n true || { [[ -t 0 ]] && sudo -v; }; }; } >/dev/null 2>&1 ||
      die "system packages are missing. As root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  quietly "Updating the package lists" "${as_root[@]}" apt-get update
  quietly "Installing ${missing[*]}" "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y --no-install-recommends "${missing[@]}"
  rm -f "$venv/.offstep-installed" # so that the build looks for its dependencies again
}

need_python() {
  local package missing=()
  if [[ ! -x $python ]]; then
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' || die "python3 must be 3.10 or later"
    quietly "Making .venv" python3 -m venv "$venv"
  fi
  for package in "$@"; do
    compgen -G "$venv/lib/python*/site-packages/${package//-/_}-*.dist-info" >/dev/null ||
      missing+=("$package")
  done
  ((${#missing[@]} == 0)) ||
    quietly "Installing ${missing[*]} into .venv" "$python" -m pip install \
      --constraint "$simulator/requirements.txt" "${missing[@]}"
}

# The arguments are further Python packages. PyTorch's own dependencies bring cuda.h.
install_package() {
  need_system
  need_python torch numpy meson-python ninja patchelf "$@"
  local stamp=$venv/.offstep-installed
  [[ -f $stamp && -f $root/build/release/build.ninja &&
    -z $(cd "$root" && find simd gpu lib tools/offload-bench meson* */meson.build pyproject.toml \
      -newer "$stamp" -not -name __pycache__ -print -quit) ]] && return
  [[ -n $("$python" "$root/gpu/find_cuda_header.py") ]] || need_python nvidia-cuda-runtime-cu12
  quietly "Building offstep" "$python" -m pip install --no-build-isolation --no-deps \
    --force-reinstall --config-settings=build-dir="$root/build/release" \
    --config-settings=setup-args=-Dtests=true "$root"
  touch "$stamp"
}

# Builds the simulated GPU, and has .venv's Python turn it on wherever SIMGPU_DEVICES is set.
need_simulator() {
  local packages=("$venv"/lib/python*/site-packages)
  "$python" "$simulator/python/simgpu/versions.py" || exit
  need_python nvidia-cuda-crt
  [[ -f $root/build/sim/build.ninja ]] ||
    quietly "Configuring the simulated GPU" meson setup "$root/build/sim" "$simulator" \
      -Dnvidia="${packages[0]}/nvidia"
  [[ $(ninja -C "$root/build/sim" -n) == *"no work to do"* ]] ||
    quietly "Building the simulated GPU" ninja -C "$root/build/sim"
  local hook="$simulator/python"$'\n''import os; "SIMGPU_DEVICES" in os.environ and __import__("simgpu.activate")'
  [[ $(cat "${packages[0]}/simgpu.pth" 2>/dev/null) == "$hook" ]] || echo "$hook" >"${packages[0]}/simgpu.pth"
}

# Kept out of .venv, where Transformers and Accelerate would find it and behave differently.
need_deepspeed() {
  need_python einops hjson msgpack psutil py-cpuinfo pydantic tqdm
  compgen -G "$root/build/peers/deepspeed-*.dist-info" >/dev/null ||
    quietly "Installing DeepSpeed into build/peers" \
      "$python" -m pip install --no-deps --target "$root/build/peers" 'deepspeed>=0.20.3'
}

# Kept out of .venv for the same reason. Only their optimizers are used, which need only PyTorch.
need_other_optimizers() {
  compgen -G "$root/build/optimizers/timm-*.dist-info" >/dev/null ||
    quietly "Installing other optimizers into build/optimizers" "$python" -m pip install --no-deps \
      --target "$root/build/optimizers" bitsandbytes lion-pytorch madgrad prodigyopt schedulefree timm
}

# It pins older versions of Transformers and TRL, so it has an environment that borrows from .venv.
need_llamafactory() {
  local own=$root/build/llamafactory packages=("$venv"/lib/python*/site-packages)
  [[ ! -x $own/bin/llamafactory-cli ]] || return 0
  quietly "Making build/llamafactory" "$python" -m venv --without-pip "$own"
  echo "import site; site.addsitedir('${packages[0]}')" >"$own/${packages[0]#"$venv"/}/borrowed.pth"
  quietly "Installing LLaMA-Factory into build/llamafactory" "$own/bin/python" -m pip install \
    --constraint "$simulator/requirements.txt" llamafactory 'transformers[kernels]'
  sed "1c#!$own/bin/python" "$venv/bin/torchrun" >"$own/bin/torchrun"
  chmod +x "$own/bin/torchrun"
}
