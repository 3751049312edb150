def build_facts() -> dict[str, str]:
    """The compiler that built the CPU kernels, and the instruction sets that they can use here."""

def instruction_sets() -> list[str]:
    """Those of `avx512`, `avx2` and `baseline` that this machine runs. The first is the best, and the default."""

def use_instruction_set(name: str) -> None:
    """Run the CPU kernels of every thread on this instruction set. No result changes, only speed."""
