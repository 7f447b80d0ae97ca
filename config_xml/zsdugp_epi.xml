<?xml version="1.0" encoding="UTF-8"?>
<!-- ZS-DUGP for raw EPI scans. The gadget regrids and corrects them itself, so no EPI gadget precedes it. -->
<configuration>
  <version>2</version>
  <readers>
    <reader><dll>gadgetron_core_readers</dll><classname>AcquisitionReader</classname></reader>
    <reader><dll>gadgetron_core_readers</dll><classname>WaveformReader</classname></reader>
  </readers>
  <writers>
    <writer><dll>gadgetron_core_writers</dll><classname>ImageWriter</classname></writer>
  </writers>
  <stream>
    <!-- Whitens with the noise scan of this measurement, or of the earlier one that the header names. -->
    <gadget><dll>gadgetron_mricore</dll><classname>NoiseAdjustGadget</classname></gadget>
    <external>
      <execute type="python" name="gadget" target="run"/>
      <configuration>
        <property name="pixels" value="integer"/>
        <property name="preset" value="balanced"/>
      </configuration>
    </external>
    <!-- Add no AutoScaleGadget: it scales each image by itself, which changes the ratios between them. -->
    <gadget><dll>gadgetron_mricore</dll><classname>ImageFinishGadget</classname></gadget>
  </stream>
</configuration>
