"""Finds secrets and replaces them with placeholders. Everything passes through here on its way to a tape."""
