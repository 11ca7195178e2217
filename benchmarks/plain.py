"""The rsnas command line, with the reference net added as the architecture `plain`.

Train it with `python -m benchmarks.plain train DATASET --arch plain -o RUN`.
"""

from rsnas.nets.registry import FAMILIES, Family, register

if __name__ == "__main__":
    register(
        Family(
            name="plain",
            builder="benchmarks.plain_net:build",
            # It trains with the same settings as the nets that it is compared with.
            tasks=FAMILIES["fast"].tasks,
            named={"plain": {}},
        )
    )
    # The help lists the architectures that are registered when this is imported.
    from rsnas.cli.main import main

    main()
