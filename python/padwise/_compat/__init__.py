"""Opens what earlier releases stored. No other package knows how they differed."""
