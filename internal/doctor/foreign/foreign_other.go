//go:build !linux

package foreign

import (
	"errors"
	"net/netip"
)

// DroppedBy needs Linux.
func DroppedBy([]Flow) ([]Culprit, error) { return nil, errors.ErrUnsupported }

// ReadZoning needs Linux.
func ReadZoning() (Zoning, error) { return Zoning{}, errors.ErrUnsupported }

// Translated needs Linux.
func Translated([]Flow) ([]Translation, error) { return nil, errors.ErrUnsupported }

// ChainNames needs Linux.
func ChainNames() ([]string, error) { return nil, errors.ErrUnsupported }

// Addresses finds none without Linux.
func Addresses() []netip.Addr { return nil }
