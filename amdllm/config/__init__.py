"""From a command line to a composed config, and the data under conf/."""
