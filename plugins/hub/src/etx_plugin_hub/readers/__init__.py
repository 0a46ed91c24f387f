"""From files as people have them to images, texts and waveforms."""
