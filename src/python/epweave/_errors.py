"""The runtime's errors and warnings."""


class ExpertParallelError(RuntimeError):
    """Something that cannot run expert-parallel. The message gives the cause and the remedy."""


class NoExpertsError(ExpertParallelError):
    """No experts were found, as against found and refused. It may simply be a dense model."""


class ExpertParallelWarning(UserWarning):
    """Something that was left undone, such as a block that stays whole. The message says why."""


def refusal(
    where: str, cause: str, remedy: str, kind: type[ExpertParallelError] = ExpertParallelError
) -> ExpertParallelError:
    return kind(f"{where}: {cause}. {remedy}.")
