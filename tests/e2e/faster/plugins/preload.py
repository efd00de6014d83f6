"""Has the scheduler import the large libraries once, so that each task that it forks need not."""

import sys

if "scheduler" in sys.argv:
    import openai.resources.chat  # noqa: F401
    import pydantic_ai.models.openai  # noqa: F401
