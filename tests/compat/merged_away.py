"""Released classes and functions that were never public, and whose work is now done elsewhere.

Every other released class and function is still found under its old name. Nothing public may stand here.
"""

# A released module's name, and the names that it no longer has. The module itself still imports.
MERGED_AWAY: dict[str, list[str]] = {}
