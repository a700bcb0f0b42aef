//go:build !linux

package sockets

import (
	"errors"

	"github.com/berth/berth/api"
)

// Logins is not supported on this system, which has no firewall to need it.
func Logins(api.Spans) ([]Login, error) { return nil, errors.ErrUnsupported }

// Programs knows none on this system.
func Programs([]Listener, func(Listener) bool) map[Socket]Program { return nil }
