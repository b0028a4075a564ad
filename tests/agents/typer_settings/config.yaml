model: gpt-4o-mini
tones: [warm, brisk, formal, playful]
