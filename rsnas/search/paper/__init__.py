"""The published search: RBPC-NAS, its ablations, and its baseline NAS-HRIS.

RBPC-NAS is by Zhou Peng and Yang Jun, Journal of Xidian University 48(5):47-57, 2021. NAS-HRIS is
by Zhang et al., Sensors 20(18):5292, 2020.

A one-shot search trains a supernet, prunes it, and proposes genotypes. `survivors` runs it, and
ranks the proposals under the constraints.
"""
