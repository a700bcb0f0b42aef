package nft

import (
	"iter"

	"github.com/berth/berth/internal/node/firewall"
)

// Restore puts each of the rules in force in turn, unless there is a table
// already, and reports whether it did. The table gets no stamp, so that an agent
// prefers its saved state to it.
func Restore(steps iter.Seq[*firewall.Rules]) (bool, error) {
	l, err := dial()
	if err != nil {
		return false, err
	}
	defer l.close()
	if installed, err := l.installed(); err != nil || installed {
		return false, err
	}
	unlock, err := lockNamespace()
	if err != nil {
		return false, err
	}
	defer unlock()
	for rules := range steps {
		k := Kernel{writer: l, rules: rules}
		if err := k.rebuild(); err != nil {
			return false, err
		}
	}
	return true, nil
}
