"""The runtime's one error type."""


class ExpertParallelError(RuntimeError):
    """Something that cannot run expert-parallel. The message gives the cause and the remedy."""


def refusal(where: str, cause: str, remedy: str) -> ExpertParallelError:
    return ExpertParallelError(f"{where}: {cause}. {remedy}.")
