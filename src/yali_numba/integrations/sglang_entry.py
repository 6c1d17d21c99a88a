"""Giving SGLang our hooks.

Every process of every SGLang server calls this once the package is installed, so without the
variable it imports nothing of SGLang's, and nothing that takes time.
"""

from ..util.log import switched_on


def register() -> None:
    if not switched_on("YALI_SGLANG"):
        return
    try:
        from .sglang import names

        names.SGLANG.require(names.ALL)
        from .sglang import hooks

        hooks.register()
    except Exception as error:
        # SGLang would log an Exception, and go on with none of the hooks or with some.
        raise SystemExit(f"yali: {error}") from error
