from flowsolve.cli import main

raise SystemExit(main())
