torch_version: str
compiler: str
instruction_sets: list[str]
