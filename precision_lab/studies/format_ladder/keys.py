from precision_lab.studies.kl_vs_fp32.keys import ComparisonConfig

Config = ComparisonConfig
