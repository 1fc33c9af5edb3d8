"""The calls that need torch or transformers. Each imports them only when it is made."""


def register_transformers() -> None:
    """Makes `experts_implementation="tilekit"` available to every transformers model."""
    try:
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        error.add_note("tilekit needs transformers 5.17: pip install 'tilekit[transformers]'.")
        raise
    from .transformers_experts import experts_forward

    ExpertsInterface.register("tilekit", experts_forward)
