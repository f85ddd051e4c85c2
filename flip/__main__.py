from flip.cli.main import main

main()
