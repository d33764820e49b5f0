version: "2"

run:
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - depguard
    - durationcheck
    - errorlint
    - gocheckcompilerdirectives
    - nolintlint
    - unconvert
    - wastedassign
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    # Imports point one way: rsocket, rdmacm, uverbs, providers, then work and
    # sys, then abi. An entry that ends in $ is one package; any other is a prefix.
    depguard:
      rules:
        unsafe:
          files: ["$all", "!**/internal/**", "!**/integration/bench/cgo/**"] # cgo imports it
          deny:
            - pkg: unsafe$
              desc: unsafe stays in internal/
        cgo:
          files: ["$all", "!**/integration/**"]
          deny:
            - pkg: C$
              desc: only the peers that tests compare with use cgo
        leaves:
          list-mode: strict
          files: ["**/internal/abi/**", "**/negotiation/**", "!$test"]
          allow:
            - $gostd
        sys-and-work:
          list-mode: strict
          files: ["**/internal/sys/**", "**/uverbs/work/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/goverbs/goverbs/internal/abi$
        providers:
          list-mode: strict
          files: ["**/internal/provider/**", "**/internal/command/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/goverbs/goverbs/internal/
            - github.com/goverbs/goverbs/uverbs/work$
        uverbs:
          list-mode: strict
          files: ["**/uverbs/*.go", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/goverbs/goverbs/internal/
            - github.com/goverbs/goverbs/negotiation$
            - github.com/goverbs/goverbs/uverbs/work$
        mad:
          list-mode: strict
          files: ["**/mad/**", "!**/cmd/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/goverbs/goverbs/internal/
            - github.com/goverbs/goverbs/mad
            - github.com/goverbs/goverbs/uverbs
        rdmacm:
          list-mode: strict
          files: ["**/rdmacm/*.go", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/goverbs/goverbs/internal/
            - github.com/goverbs/goverbs/mad
            - github.com/goverbs/goverbs/negotiation$
            - github.com/goverbs/goverbs/uverbs
        rsocket:
          list-mode: strict
          files: ["**/rdmacm/rsocket/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/goverbs/goverbs/internal/
            - github.com/goverbs/goverbs/negotiation$
            - github.com/goverbs/goverbs/rdmacm
            - github.com/goverbs/goverbs/uverbs
        netlinkls:
          list-mode: strict
          files: ["**/netlinkls/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/goverbs/goverbs/internal/
            - github.com/goverbs/goverbs/mad
            - github.com/goverbs/goverbs/netlinkls
            - github.com/goverbs/goverbs/uverbs
            - github.com/vishvananda/netlink
        commands:
          files: ["**/cmd/**", "!**/integration/**", "!**/cmdtest/**", "!$test"]
          deny:
            - { pkg: github.com/goverbs/goverbs/internal/, desc: commands use only the public API }
            - { pkg: github.com/goverbs/goverbs/integration, desc: commands use only the public API }
        emulator: # It must not repeat the library's mistakes.
          list-mode: strict
          files: ["**/integration/guest/internal/emulator/**"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/goverbs/goverbs/integration/guest/internal/emulator
        rdmatest:
          list-mode: strict
          files: ["**/internal/testutil/rdmatest/**", "!$test"]
          allow:
            - $gostd
  exclusions:
    rules:
      - linters: [errcheck]
        source: '^\s*defer .*\.Close\('
      - linters: [errcheck]
        path: _test\.go$
        text: 'Close` is not checked'

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
