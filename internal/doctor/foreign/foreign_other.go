//go:build !linux

package foreign

import "errors"

// DroppedBy needs Linux.
func DroppedBy([]Flow) ([]Culprit, error) { return nil, errors.ErrUnsupported }

// ReadZoning needs Linux.
func ReadZoning() (Zoning, error) { return Zoning{}, errors.ErrUnsupported }

// Translations needs Linux.
func Translations([]Flow) ([]Translation, error) { return nil, errors.ErrUnsupported }

// Attachments finds none without Linux.
func Attachments() []Attachment { return nil }
