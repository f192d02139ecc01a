"""The kinds of document as pydantic models, and the checks that need only the one document."""
