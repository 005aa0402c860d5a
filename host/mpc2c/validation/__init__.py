"""Evidence on the integer controller, from cases that neither trained nor chose it."""
