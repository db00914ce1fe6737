from localspec_tui.cli.main import main

main()
