"""The kinds of document, and what each must look like on its own."""
