from mechinterp.cli.app import main

main()
