from hf_ladder.cli import main

raise SystemExit(main())
