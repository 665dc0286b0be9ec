torch_version: str
compiler: str
instruction_sets: list[str]

def hide_standard_templates(name_part: str) -> None: ...
