from cogmill.cli import main

main()
