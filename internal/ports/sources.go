package ports

import "github.com/berth/berth/api"

// CommonSources returns the sources that both ranges let in.
func CommonSources(a, b api.Range) (common []api.Source) {
	for _, p := range a.Sources() {
		for _, q := range b.Sources() {
			switch {
			case !p.Overlaps(q):
			case p.Bits() > q.Bits():
				common = append(common, api.Source(p.String()))
			default:
				common = append(common, api.Source(q.String()))
			}
		}
	}
	return common
}
