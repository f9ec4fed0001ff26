"""What tests share: real servers and jobs (`processes`), and a toy adapter (`toy`)."""
