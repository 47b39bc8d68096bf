from cogmill.cli.main import main

main()
