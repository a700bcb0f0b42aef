package up

import (
	"fmt"
	"log/slog"

	"github.com/berth/berth/internal/node/firewall/nft"
)

// CheckFirewall returns an error if this process could not keep the host's
// rules. It lets berth up refuse before it has stored anything.
func CheckFirewall() error {
	kernel, err := nft.Open(slog.New(slog.DiscardHandler))
	if err != nil {
		return cannotEnforce(err)
	}
	kernel.Close()
	return nil
}

func cannotEnforce(cause error) error {
	return fmt.Errorf("cannot enforce the ranges' sources, so nothing was started: %w\n"+
		"Berth enforces them on Linux, under sudo. To run with every port open to whoever reaches this host, give --firewall=false", cause)
}
