package nft

import (
	"iter"
	"log/slog"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/addresses"
	"github.com/berth/berth/internal/node/firewall"
)

// Restore puts each of the rules in force in turn, unless there is a table
// already, and reports whether it did.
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
	// A kernel without routing lookups needs the host's addresses, which are yet to come. Any may be one.
	everywhere, _ := api.AnySource.Prefixes()
	k := Kernel{log: slog.New(slog.DiscardHandler), writer: l, plan: plan{host: addresses.Host{Own: everywhere}, ephemeral: ephemeralPorts()}}
	for rules := range steps {
		k.rules = rules
		if err := k.rebuild(); err != nil {
			return false, err
		}
	}
	return true, nil
}
