"""The two ways a call fails: the caller's mistake, or the engine's end."""


class InvalidInputError(ValueError):
    """An option, prompt or checkpoint was refused. Nothing has changed, and the message names the cause."""


class EngineDeadError(RuntimeError):
    """The engine was shut down or a worker failed. Every open and later call raises this."""


class PromptTooLongError(InvalidInputError):
    """A prompt does not fit the context. Clients of the server trim a conversation when they are told so."""
