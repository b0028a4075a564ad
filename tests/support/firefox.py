"""Firefox under Selenium, with none of its background traffic."""

import os
import shutil

_OFF = """
    app.normandy.enabled app.shield.optoutstudies.enabled app.update.auto app.update.checkInstallTime
    browser.discovery.enabled browser.newtabpage.enabled browser.region.update.enabled browser.search.update
    browser.safebrowsing.blockedURIs.enabled browser.safebrowsing.downloads.enabled
    browser.safebrowsing.malware.enabled browser.safebrowsing.phishing.enabled browser.topsites.contile.enabled
    datareporting.healthreport.uploadEnabled datareporting.policy.dataSubmissionEnabled
    datareporting.usage.uploadEnabled dom.push.connection.enabled extensions.blocklist.enabled
    extensions.getAddons.cache.enabled extensions.systemAddon.update.enabled extensions.update.enabled
    media.gmp-manager.updateEnabled network.captive-portal-service.enabled network.connectivity-service.enabled
    network.prefetch-next toolkit.telemetry.enabled toolkit.telemetry.unified
"""
_PREFERENCES = dict.fromkeys(_OFF.split(), False) | {
    "app.update.disabledForTesting": True,
    "browser.region.network.url": "",
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "network.dns.disabled": True,  # whatever was missed finds no host
    "network.trr.mode": 5,
    "network.proxy.type": 0,
}
# Firefox honours some of those preferences only with the first of these.
_VARIABLES = {"MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1", "MOZ_CRASHREPORTER_DISABLE": "1"}


def firefox_path():
    return shutil.which("firefox-esr") or shutil.which("firefox")


def launch(home):
    """Both programs are named, so Selenium never starts its manager, which would download them and report usage."""
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.binary_location = firefox_path()
    for argument in ("--headless", "--width=1400", "--height=900"):
        options.add_argument(argument)
    for name, value in _PREFERENCES.items():
        options.set_preference(name, value)
    service = webdriver.FirefoxService(shutil.which("geckodriver"), env=os.environ | _VARIABLES | {"HOME": str(home)})
    return webdriver.Firefox(options, service)
