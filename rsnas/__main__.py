from rsnas.cli.main import main

main()
