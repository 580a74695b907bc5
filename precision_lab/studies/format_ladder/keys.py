from precision_lab.studies.kl_vs_fp32.keys import ComparisonConfig


class Config(ComparisonConfig):
    pass
