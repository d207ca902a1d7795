"""Images and audio: from files to the features that stand in for a prompt's placeholder tokens."""
