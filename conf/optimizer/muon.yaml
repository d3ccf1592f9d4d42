# Muon for the layers' matrices and AdamW for the rest, at one learning rate, with warm-up and cosine decay.
name: muon
schedule: cosine
