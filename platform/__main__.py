from omtseg.cli import main

main()
