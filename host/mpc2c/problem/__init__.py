"""The problems that users declare, and their transcription to parametric NLPs."""
