"""From text to token ids, and the rules on length and supervision that every kind of record shares."""
