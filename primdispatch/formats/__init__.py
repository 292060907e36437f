"""Other tools' files: benchdnn's batch files and oneDNN's logs."""
