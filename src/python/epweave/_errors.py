"""The runtime's errors."""


class ExpertParallelError(RuntimeError):
    """Something that cannot run expert-parallel. The message gives the cause and the remedy."""


class RemoteAttributeError(ExpertParallelError, AttributeError):
    """Also an AttributeError, so that code which probes with `hasattr` still works."""


def refusal(where: str, cause: str, remedy: str) -> ExpertParallelError:
    return ExpertParallelError(f"{where}: {cause}. {remedy}.")
