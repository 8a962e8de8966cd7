"""From files of text to token ids. Nothing is imported here, so --help is quick."""
