# AdamW with 8-bit moments, which take about a quarter of the memory. Needs spanloom[adam8bit].
name: adamw8bit
schedule: cosine
