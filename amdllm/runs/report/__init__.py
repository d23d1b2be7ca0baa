"""Run folders as one HTML page. It is made from the files alone, whatever state they were left in."""
