"""Reads the main script for ways of saving that would fail, hours later, on a sharded optimizer."""

import ast
import functools
import inspect
import os
import re
import sys
from collections.abc import Iterator

_OPTIMIZER = re.compile(r"(^|[._])opt(im\w*|s|_\w+)?(\[.*\])?$", re.IGNORECASE)
_ONE_RANK = re.compile(
    r"main_process|global_zero|(rank|process_index)(\(\))? (== 0|in )|not \S*rank"
)


def _method_calls(tree: ast.AST, name: str) -> Iterator[ast.Attribute]:
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr == name
        ):
            yield node.func


def fault_in(source: str) -> str | None:
    tree = ast.parse(source)
    for call in _method_calls(tree, "state_dict"):
        owner = ast.unparse(call.value)
        if _OPTIMIZER.search(owner) and not any(_method_calls(tree, "consolidate_state_dict")):
            return (
                f"line {call.lineno} calls {owner}.state_dict(), but each rank will hold only a "
                "slice of it. Call consolidate_state_dict() on every rank first, or save() instead"
            )
    for branch in ast.walk(tree):
        if not isinstance(branch, ast.If) or not _ONE_RANK.search(ast.unparse(branch.test)):
            continue
        for statement in branch.body:
            for name in ("save_state", "save_checkpoint"):
                for call in _method_calls(statement, name):
                    if re.search("acc|trainer", ast.unparse(call.value), re.IGNORECASE):
                        return (
                            f"line {call.lineno} calls {name}() on one rank, but each must write "
                            "its slice. Call it on every rank"
                        )
    return None


@functools.cache
def require_script_saves_on_all_ranks() -> None:
    if os.environ.get("OFFSTEP_CHECK_SCRIPT") == "0":
        return
    main = sys.modules.get("__main__")
    try:
        fault = fault_in(inspect.getsource(main)) if main else None
    except (OSError, TypeError, SyntaxError):  # a notebook, or a frozen program
        return
    if fault:
        raise RuntimeError(
            f"offstep: sharded, this script would fail at its first checkpoint: in "
            f"{getattr(main, '__file__', 'it')}, {fault}; or do not shard. If that line does "
            "no such thing, set OFFSTEP_CHECK_SCRIPT=0"
        )
