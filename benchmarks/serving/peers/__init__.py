"""The servers that attnd is measured against."""
