"""Gives a step a fixed speed, so that no test's choice of a layout depends on how busy the machine is."""


def install():
    from dgl_dgcnhn.trainer.doctor_report import Rates
    from dgl_dgcnhn.trainer.training import probe

    probe._step_rates = lambda *_: Rates(columns_per_second=11e9)
