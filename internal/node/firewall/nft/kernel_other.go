//go:build !linux

package nft

import (
	"errors"
	"iter"
	"log/slog"
	"net/netip"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/dockerd"
)

// Supported reports whether this system has the kernel part.
const Supported = false

var errUnsupported = errors.New("the firewall needs Linux with nftables; everything else works without it")

// Kernel cannot be opened on this system.
type Kernel struct{}

// Open fails on this system.
func Open(*slog.Logger) (*Kernel, error) { return nil, errUnsupported }

// Install fails on this system.
func (*Kernel) Install(*firewall.Rules) error { return errUnsupported }

// Update fails on this system.
func (*Kernel) Update(_, _ []api.Claim) error { return errUnsupported }

// UpdateAccess fails on this system.
func (*Kernel) UpdateAccess(firewall.Access) error { return errUnsupported }

// UpdateSources fails on this system.
func (*Kernel) UpdateSources(api.NamedSources) error { return errUnsupported }

// ShowDrops fails on this system.
func ShowDrops() (firewall.RecentDrops, error) { return firewall.RecentDrops{}, errUnsupported }

// Repair fails on this system.
func (*Kernel) Repair() error { return errUnsupported }

// Queued is empty on this system.
func (*Kernel) Queued() []string { return nil }

// Table fails on this system.
func (*Kernel) Table() ([]firewall.ListedRange, bool, error) { return nil, false, errUnsupported }

// Altered never fires on this system.
func (*Kernel) Altered() <-chan struct{} { return nil }

// Health fails on this system.
func (*Kernel) Health() (firewall.Health, error) { return firewall.Health{}, errUnsupported }

// RecentDrops fails on this system.
func (*Kernel) RecentDrops() (firewall.RecentDrops, error) { return ShowDrops() }

// OpenByHand fails on this system.
func OpenByHand(api.Spans, time.Duration) error { return errUnsupported }

// FollowDocker fails on this system.
func FollowDocker(func() (dockerd.Service, error)) (bool, error) { return false, errUnsupported }

// Close does nothing on this system.
func (*Kernel) Close() {}

// Show fails on this system.
func Show() (firewall.Listing, error) { return firewall.Listing{}, errUnsupported }

// Restore fails on this system.
func Restore(iter.Seq[*firewall.Rules]) (bool, error) { return false, errUnsupported }

// Installed fails on this system.
func Installed() (bool, error) { return false, errUnsupported }

// CheckIdle fails on this system.
func CheckIdle() error { return errUnsupported }

// Remove fails on this system.
func Remove() (bool, error) { return false, errUnsupported }

// CheckRouting fails on this system.
func CheckRouting(netip.Addr) error { return errUnsupported }
