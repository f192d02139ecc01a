"""From checked documents to a desired state: references, inheritance, defaults and matrices."""
